# Balances gRPC (port 50050) and HTTP (port 8080) over every address of the name `routers`.
static_resources:
  listeners:
    - name: grpc
      address: {socket_address: {address: 0.0.0.0, port_value: 50050}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: grpc
                # Routers send a heartbeat after 10 quiet seconds.
                stream_idle_timeout: 60s
                generate_request_id: false
                http_filters: &filters
                  - name: envoy.filters.http.router
                    typed_config: {"@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router}
                route_config:
                  virtual_hosts:
                    - name: tokenway
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route:
                            cluster: routers_grpc
                            # The default of 15 seconds would cut any longer answer.
                            timeout: 0s
                            retry_policy: &retry
                              # Only before a response has begun, as from a draining router.
                              # A gRPC server that stops ends the calls it has not picked up as cancelled.
                              retry_on: connect-failure,refused-stream,reset,unavailable,cancelled,retriable-status-codes
                              retriable_status_codes: [503]
                              num_retries: 3
                              # A router that is gone has the fewest requests, so it is picked again and again.
                              host_selection_retry_max_attempts: 50
                              retry_host_predicate:
                                - name: envoy.retry_host_predicates.previous_hosts
                                  typed_config: {"@type": type.googleapis.com/envoy.extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate}
    - name: http
      address: {socket_address: {address: 0.0.0.0, port_value: 8080}}
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: http
                # An answer that is not streamed is silent until it is complete.
                stream_idle_timeout: 3600s
                http_filters: *filters
                route_config:
                  virtual_hosts:
                    - name: tokenway
                      domains: ["*"]
                      routes:
                        - match: {prefix: /}
                          route: {cluster: routers_http, timeout: 0s, retry_policy: *retry}
  clusters:
    - name: routers_grpc
      type: STRICT_DNS
      dns_refresh_rate: 2s
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 1s
      lb_policy: LEAST_REQUEST
      # The defaults allow 1,024 streams and 3 retries at a time. Routers do their own admission.
      circuit_breakers: &unbroken
        thresholds: [{max_connections: 65536, max_pending_requests: 65536, max_requests: 65536, max_retries: 65536}]
      typed_extension_protocol_options:
        envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
          "@type": type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
          explicit_http_config:
            http2_protocol_options: {connection_keepalive: {interval: 10s, timeout: 5s}}
      health_checks:
        - {timeout: 2s, interval: 1s, no_traffic_interval: 1s, unhealthy_threshold: 2, healthy_threshold: 1, grpc_health_check: {service_name: readiness}}
      load_assignment:
        cluster_name: routers_grpc
        endpoints:
          - lb_endpoints: [{endpoint: {address: {socket_address: {address: routers, port_value: 50051}}}}]
    - name: routers_http
      type: STRICT_DNS
      dns_refresh_rate: 2s
      dns_lookup_family: V4_PREFERRED
      connect_timeout: 1s
      lb_policy: LEAST_REQUEST
      circuit_breakers: *unbroken
      health_checks:
        - {timeout: 2s, interval: 1s, no_traffic_interval: 1s, unhealthy_threshold: 2, healthy_threshold: 1, http_health_check: {path: /ready}}
      load_assignment:
        cluster_name: routers_http
        endpoints:
          - lb_endpoints: [{endpoint: {address: {socket_address: {address: routers, port_value: 8000}}}}]
