# A first look: five functions, two sizes, two layouts.
functions: [abs, exp, sin, sqrt, sigmoid]
elements: [1000, 1000000]
