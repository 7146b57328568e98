"""`commlib bench links`: times the link between every two hosts, and names what is slow."""
