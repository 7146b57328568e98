"""The program that checks and times collectives, messages and links, with any library."""
