"""What training changed: differences of weights, studies and reports."""
