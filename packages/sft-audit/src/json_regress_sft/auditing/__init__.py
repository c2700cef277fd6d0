"""Running an audit, merging its pieces, and comparing two. (Named `audit`, it would hide the function.)"""
