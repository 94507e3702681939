"""`summary`: what trains, what is frozen and why, as a table.

Read `survey` first: it has the public function, chooses the lines and fills in their cells. `table`
prints them as text or HTML, and `row` has the class in which `survey` hands a line to `table`.
"""
