// Memory that a communicator's ranks can reach without staging.
#pragma once

#include <cstdint>
#include <tutti/communicator.hpp>

namespace tutti {
inline namespace v1 {

// Zeroed elements from ncclMemAlloc: in host memory for a CPU rank, and otherwise on the current GPU, where the
// CPU may not read them.
template <class T>
class Buffer {
  static_assert(Element<T>, "a Buffer holds trivially copyable elements");

 public:
  Buffer() = default;
  Buffer(const Communicator& comm, std::size_t size) : size_(size) {
    if (size > SIZE_MAX / sizeof(T)) detail::refuse(std::to_string(size) + " elements are too many for any buffer");
    const detail::HostOnlyScope scope(!comm.onGpu());
    void* memory = nullptr;
    detail::check(ncclMemAlloc(&memory, size * sizeof(T)));
    data_.reset(static_cast<T*>(memory));
  }

  T* data() { return data_.get(); }
  const T* data() const { return data_.get(); }
  std::size_t size() const { return data_ ? size_ : 0; }
  T* begin() { return data(); }
  T* end() { return data() + size(); }
  const T* begin() const { return data(); }
  const T* end() const { return data() + size(); }
  T& operator[](std::size_t index) { return data()[index]; }
  const T& operator[](std::size_t index) const { return data()[index]; }

 private:
  struct Free {
    void operator()(T* memory) const { ncclMemFree(memory); }
  };

  std::unique_ptr<T, Free> data_;
  std::size_t size_ = 0;
};

// A Buffer that is registered as a symmetric window. All ranks make theirs together, with the same size.
template <class T>
class Window : public Buffer<T> {
 public:
  Window(const Communicator& comm, std::size_t size)
      : Buffer<T>(comm, size), registration_(std::make_shared<Registration>(comm.handle_)) {
    Group::keepAlive(registration_);
    comm.run(ncclCommWindowRegister(comm.get(), this->data(), size * sizeof(T), &registration_->window,
                                    NCCL_WIN_COLL_SYMMETRIC));
  }
  Window(Window&&) noexcept = default;
  Window& operator=(Window other) noexcept {
    std::swap<Buffer<T>>(*this, other);
    registration_.swap(other.registration_);
    return *this;
  }
  ~Window() = default;

  ncclWindow_t get() const { return registration_ ? registration_->window : nullptr; }

  // Writes into the peer's window from its element `offset` on, then raises a signal there for waitSignal.
  template <Input In>
  requires std::same_as<ElementOf<In>, T>
  void put(In&& in, int peer, std::size_t offset = 0, cudaStream_t stream = nullptr) const {
    const std::size_t count = std::ranges::size(in);
    if (offset > this->size() || count > this->size() - offset) {
      detail::refuse("put: " + std::to_string(count) + " elements from " + std::to_string(offset) +
                     " on do not fit in a window of " + std::to_string(this->size()));
    }
    const ncclComm_t comm = registration_ ? *registration_->comm : nullptr;
    detail::check(ncclPutSignal(std::ranges::data(in), count * sizeof(T), ncclUint8, peer, get(), offset * sizeof(T), 0,
                                0, 0, comm, stream),
                  comm);
    Group::involve(registration_->comm);
  }

 private:
  struct Registration {
    explicit Registration(std::shared_ptr<ncclComm_t> owner) : comm(std::move(owner)) {}
    Registration(const Registration&) = delete;
    Registration& operator=(const Registration&) = delete;
    // Destroying a communicator has already deregistered its windows.
    ~Registration() {
      if (window != nullptr && *comm != nullptr) ncclCommWindowDeregister(*comm, window);
    }

    std::shared_ptr<ncclComm_t> comm;
    ncclWindow_t window = nullptr;
  };

  std::shared_ptr<Registration> registration_;
};

}  // namespace v1
}  // namespace tutti
