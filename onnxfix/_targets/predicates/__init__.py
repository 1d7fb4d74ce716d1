"""The named predicates that a restriction can use as its `form`."""
