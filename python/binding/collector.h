#pragma once

// Lets Python's collector see the references that autograd holds to Python objects.
//
// A hook or a Function's context hangs on a node, which many tensors and other nodes may share, so
// no one tensor can report it as its own. Before each collection, the part of the autograd graph
// that only Python's objects own is therefore found by counting references. Its shape is mirrored
// in Python lists, which the tensors then report. The mirror goes when the collection ends.

#include "python/binding/binding.h"

namespace plait::python {

/// A reference from C++ to a Python object. The collector sees it if its owner, a node, a hook or a
/// recomputation, has `id()` as its `python_object`.
class PythonReference {
 public:
  explicit PythonReference(nb::handle object);
  PythonReference(const PythonReference&) = default;
  PythonReference(PythonReference&&) = default;
  PythonReference& operator=(const PythonReference&) = delete;
  ~PythonReference();

  nb::object get() const;
  void* id() const { return holder_.ptr(); }

 private:
  nb::object holder_;
};

/// For the classes of tensors and of nodes.
extern const PyType_Slot kCollectedSlots[];

/// Cleared by any use of a tensor, as from a finaliser, since that may change the graph. What C++
/// holds then counts as alive for the rest of the collection.
inline bool is_mirror_current = false;

/// Says that the Python object around this tensor is going.
void forget_mirror_of(const TensorBase* tensor);

}  // namespace plait::python
