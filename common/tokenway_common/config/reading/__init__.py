"""Reading JSON and YAML files, and explaining what is wrong with them."""
