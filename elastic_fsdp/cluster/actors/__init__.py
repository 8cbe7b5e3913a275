"""The Ray actors that a driver owns, and the clients through which it uses them."""
