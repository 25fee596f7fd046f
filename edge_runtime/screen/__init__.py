"""The operator's web page: a process of its own that reaches stations only by their sockets."""
