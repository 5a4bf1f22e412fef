"""The methods on a user's own data: each module joins a reader, a method and a plot."""
