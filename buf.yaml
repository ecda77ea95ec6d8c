version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
    - COMMENT_FIELD
    - COMMENT_RPC
    - COMMENT_SERVICE
  ignore_only:
    COMMENT_FIELD:
      - protos/tokenway/worker
