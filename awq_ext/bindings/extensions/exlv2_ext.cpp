#include "bindings/module.h"

PyMODINIT_FUNC PyInit__exlv2_ext() { return awq::create_module("_exlv2_ext", {awq::planner_methods}); }
