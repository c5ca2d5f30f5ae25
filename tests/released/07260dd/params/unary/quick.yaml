# A first look: four functions, two sizes, two layouts.
functions: [abs, exp, sin, sigmoid]
elements: [1000, 1000000]
