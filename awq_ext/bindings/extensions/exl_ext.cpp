#include "bindings/module.h"

PyMODINIT_FUNC PyInit__exl_ext() { return awq::create_module("_exl_ext", {awq::planner_methods}); }
