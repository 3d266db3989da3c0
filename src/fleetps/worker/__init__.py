"""Earlier paths of the names that users' pickles hold. fleetps itself imports none of them."""
