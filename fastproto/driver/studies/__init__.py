"""`fastproto study`: a list of settings over the one training and evaluation loop, a table and a figure."""
