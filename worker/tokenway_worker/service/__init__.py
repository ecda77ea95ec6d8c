"""The worker's side of the link: admitting requests, and sending each event to its router."""
