"""Many runs on one flow object, against a failing provider, with some cancelled at random."""
