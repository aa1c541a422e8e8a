"""What every backend needs to drive several devices and several processes."""
