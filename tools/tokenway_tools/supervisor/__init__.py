"""Running a router and its workers on one machine, and replacing them as they serve."""
