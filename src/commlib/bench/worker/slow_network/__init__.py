"""The program that trains between hosts, with each method of sending less."""
