"""Running a router and its workers as processes on one machine."""
