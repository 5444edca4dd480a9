"""The results that an output holds: their inventory, verification, removal and timestamps."""
