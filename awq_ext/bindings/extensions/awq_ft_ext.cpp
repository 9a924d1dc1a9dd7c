#include "bindings/module.h"

PyMODINIT_FUNC PyInit__awq_ft_ext() { return awq::create_module("_awq_ft_ext", {}); }
