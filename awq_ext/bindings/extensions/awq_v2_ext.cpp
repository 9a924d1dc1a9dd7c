#include "bindings/module.h"

PyMODINIT_FUNC PyInit__awq_v2_ext() { return awq::create_module("_awq_v2_ext", {awq::planner_methods}); }
