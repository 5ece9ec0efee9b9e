"""Conversations: what a record means, how a template renders it, and how they are packed into rows."""
