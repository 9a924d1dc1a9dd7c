#pragma once

namespace awq {

// What a layout gives the portable kernels: one thread's walk down eight neighbouring columns.
// `fetch(row)` only loads, so that several rows can be in flight; `decode(packed, row)` returns an Octet.
template <class Layout, class Scale>
class ColumnReader;

}  // namespace awq
