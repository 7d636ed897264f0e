"""Assembly: turns a config into the checked objects that training and inference use."""
