// The Python face of the system's memory calls. backends/native/memory.py says what they are for.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <cstdint>
#include <new>

#include "system/system.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace foredraft {
namespace {

using Bytes = nb::ndarray<nb::numpy, uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

struct Reservation {
  ~Reservation() { system::release(start, size); }

  void* start;
  size_t size;
};

Bytes reserve(size_t size, bool huge_pages) {
  void* start = system::reserve(size, huge_pages);
  if (!start) throw std::bad_alloc();
  nb::capsule owner(new Reservation{start, size},
                    [](void* reservation) noexcept { delete static_cast<Reservation*>(reservation); });
  return Bytes(start, {size}, owner);
}

void commit(const Bytes& part) {
  if (part.size() && !system::commit(part.data(), part.size())) throw std::bad_alloc();
}

}  // namespace

void bind_memory(nb::module_& module) {
  module.attr("SYSTEM_PAGE_BYTES") = system::page_size();
  module.def("reserve", reserve, "size"_a, "huge_pages"_a);
  module.def("commit", commit, "part"_a.noconvert());
  module.def(
      "discard", [](const Bytes& pages) { system::discard(pages.data(), pages.size()); },
      "pages"_a.noconvert());
}

}  // namespace foredraft
