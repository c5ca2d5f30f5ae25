# A first look: a small and a large array, in two layouts.
axes: [all, 0]
elements: [1000, 1000000]
