"""The control socket's requests and replies, and how both sockets are opened and secured."""
