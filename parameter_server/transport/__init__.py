"""How frames get from actor to actor: the channel interface, its kinds, and an actor's loop."""
