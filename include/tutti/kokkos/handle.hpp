// An execution space instance paired with a communication space.
#pragma once

#include <concepts>
#include <tutti/kokkos/packing.hpp>
#include <tutti/kokkos/request.hpp>
#include <tutti/kokkos/scratch.hpp>

namespace tutti::kokkos {

// A set of ranks that can make calls on contiguous memory. Copies of one are the same space.
template <class Space, class ExecSpace = Kokkos::DefaultHostExecutionSpace>
concept CommunicationSpaceFor = std::copyable<Space> &&
    requires(const Space space, const ExecSpace exec, const tuttiCall_t call, std::unique_ptr<Payload> payload) {
  { Space::world(exec) } -> std::same_as<Space>;
  { space.rank() } -> std::same_as<int>;
  { space.size() } -> std::same_as<int>;
  { space.split(0, 0) } -> std::same_as<Space>;
  space.requireSuits(exec);
  // Whether this kind of call needs the execution space's memory copied to the host.
  { space.stages(exec, call.kind) } -> std::same_as<bool>;
  // Starts it after the work that is on the execution space.
  { space.start(exec, call, std::move(payload)) } -> std::same_as<Request>;
  // The calls between these two must be able to progress together. Pairs nest.
  space.beginExchange();
  space.endExchange();
  { space.scratch() } -> std::convertible_to<std::shared_ptr<detail::ScratchPool>>;
};

template <class Space>
concept CommunicationSpace = CommunicationSpaceFor<Space>;

namespace detail {

// The process's one Space for an execution space type. It lasts until Kokkos::finalize.
template <class Space, class Kind, class Make>
Space sharedUntilFinalize(const Make& make) {
  static std::optional<Space> shared;
  if (!shared) {
    shared.emplace(make());
    Kokkos::push_finalize_hook([] { shared.reset(); });
  }
  return *shared;
}

}  // namespace detail

// Elements travel in the order of `Layout`, which must be the same on all ranks. A View that is contiguous in it is
// not copied. A communication space and its requests are for one thread at a time.
template <class ExecSpace, CommunicationSpace CommSpace, class Layout>
class Handle {
  static_assert(std::same_as<Layout, Kokkos::LayoutLeft> || std::same_as<Layout, Kokkos::LayoutRight>);

 public:
  using execution_space = ExecSpace;
  using communication_space = CommSpace;
  using array_layout = Layout;

  // On the world. All ranks make their first such handle together.
  explicit Handle(const ExecSpace& space = ExecSpace()) : Handle(space, CommSpace::world(space)) {}
  explicit Handle(CommSpace comm) : Handle(ExecSpace(), std::move(comm)) {}
  Handle(const ExecSpace& space, CommSpace comm) : space_(space), comm_(std::move(comm)) { comm_.requireSuits(space_); }

  const ExecSpace& space() const { return space_; }
  const CommSpace& comm() const { return comm_; }
  int rank() const { return comm_.rank(); }
  int size() const { return comm_.size(); }

  // Ranks of equal colour come together, ordered by key and then by rank.
  Handle split(int colour, int key = 0) const {
    if (colour < 0) tutti::detail::refuse("split: the colour " + std::to_string(colour) + " is negative");
    return {space_, comm_.split(colour, key)};
  }

 private:
  ExecSpace space_;
  CommSpace comm_;
};

}  // namespace tutti::kokkos
