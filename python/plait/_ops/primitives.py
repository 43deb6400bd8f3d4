"""The primitives that the functions of this package are made of, looked up once."""

from plait._C import Op, op

# Elementwise: these broadcast, promote, and take numbers.
abs: Op = op("abs")
add: Op = op("add")
bitwise_and: Op = op("bitwise_and")
bitwise_left_shift: Op = op("bitwise_left_shift")
bitwise_not: Op = op("bitwise_not")
bitwise_or: Op = op("bitwise_or")
bitwise_right_shift: Op = op("bitwise_right_shift")
bitwise_xor: Op = op("bitwise_xor")
div: Op = op("div")
elu: Op = op("elu")
eq: Op = op("eq")
exp: Op = op("exp")
floor_divide: Op = op("floor_divide")
ge: Op = op("ge")
gelu: Op = op("gelu")
gelu_tanh: Op = op("gelu_tanh")
gt: Op = op("gt")
isinf: Op = op("isinf")
isnan: Op = op("isnan")
le: Op = op("le")
leaky_relu: Op = op("leaky_relu")
log: Op = op("log")
log1p: Op = op("log1p")
lt: Op = op("lt")
maximum: Op = op("maximum")
minimum: Op = op("minimum")
mul: Op = op("mul")
ne: Op = op("ne")
neg: Op = op("neg")
pow: Op = op("pow")
relu: Op = op("relu")
remainder: Op = op("remainder")
round: Op = op("round")
rsqrt: Op = op("rsqrt")
sigmoid: Op = op("sigmoid")
sign: Op = op("sign")
silu: Op = op("silu")
softplus: Op = op("softplus")
sqrt: Op = op("sqrt")
sub: Op = op("sub")
tanh: Op = op("tanh")
trunc: Op = op("trunc")
trunc_divide: Op = op("trunc_divide")
where: Op = op("where")

# Over `axes`, which stay with size 1.
amax: Op = op("amax")
amin: Op = op("amin")
argmax: Op = op("argmax")
argmin: Op = op("argmin")
count_nonzero: Op = op("count_nonzero")
first_extreme: Op = op("first_extreme")
integer_prod: Op = op("integer_prod")
integer_sum: Op = op("integer_sum")
logsumexp: Op = op("logsumexp")
prod: Op = op("prod")
sum: Op = op("sum")

# Along one axis.
argsort: Op = op("argsort")
cat: Op = op("cat")
cumprod: Op = op("cumprod")
cumsum: Op = op("cumsum")
flip: Op = op("flip")
slice_scatter: Op = op("slice_scatter")

# Along the last axis.
layer_norm: Op = op("layer_norm")
log_softmax: Op = op("log_softmax")
softmax: Op = op("softmax")

# By channel, the second axis.
batch_norm: Op = op("batch_norm")
blend: Op = op("blend")

# By int64 indices.
embedding: Op = op("embedding")
gather: Op = op("gather")
index: Op = op("index")
index_add: Op = op("index_add")
index_put: Op = op("index_put")
index_select: Op = op("index_select")
scatter: Op = op("scatter")
scatter_add: Op = op("scatter_add")

# Over the last two axes.
diagonal: Op = op("diagonal")

# On the whole tensor.
clone: Op = op("clone")
square_sum: Op = op("square_sum")
