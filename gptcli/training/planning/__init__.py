"""Planning: turning the user's request into a plan in which every setting is resolved."""
