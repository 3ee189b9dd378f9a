"""A plan as the steps of a CI build, and the CI providers that run them."""
