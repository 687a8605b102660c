"""The claims of Senecal, Khante and Hess, each tested on whatever results bear on it."""
