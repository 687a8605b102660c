"""Examples. This file stops an installed package of the same name from shadowing them."""
