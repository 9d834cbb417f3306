"""How much of the RAM and of each GPU our models may have, as other programs come and go."""
