# A first look: a million elements, two layouts.
axes: [all, 0]
elements: 1000000
