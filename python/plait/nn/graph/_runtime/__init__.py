"""What a call needs: its arguments, the guards, the plans and their run-time numbers."""
