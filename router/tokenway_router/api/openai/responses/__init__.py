"""`/v1/responses`, without a store: each request carries its whole conversation."""
