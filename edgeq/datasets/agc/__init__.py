"""The Atari Grand Challenge dataset of Kurin, Nowozin, Hofmann, Beyer and Leibe."""
