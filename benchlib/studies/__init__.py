"""The machinery behind single notebooks. It may change together with them."""
