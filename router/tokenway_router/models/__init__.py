"""The models that clients can ask for, and the versions of each."""
