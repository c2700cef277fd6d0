"""Running an audit, merging its pieces, and comparing two. (A package named `audit` would hide the function.)"""
