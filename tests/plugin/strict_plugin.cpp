// A net plug-in over loopback TCP that ends the process if its caller breaks a rule of the ABI.
//
// It is as awkward as the ABI allows, in the ways that real plug-ins are. Connections take several calls to make. A
// send cannot start before its receive is posted, and nothing moves except inside a call. Data for a GPU lands only
// when it is flushed. Closing a connection with requests in flight breaks all that the same thread has made.
//
// It does not use Tutti's declarations of the ABI, so that a mistake in those shows here.
//
// STRICT_NET_DEVICES  A comma list of its devices' paths in /sys. The default is two with none.
// STRICT_NET_FAIL     The function that is to fail, such as "init" or "isend".
// STRICT_NET_SLOW     The function that is to take 300 ms: "deregMr of a GPU" or "close".
// STRICT_NET_GPU      What is wrong with GPU memory: it is "not offered", or sends from it are "wrong" or "stuck".
// STRICT_NET_OFFLOAD  If set, its devices claim to need NCCL's kernels.
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace {

using Logger = void (*)(int, unsigned long, const char*, int, const char*, ...);
enum Result { kSuccess = 0, kSystemError = 2, kRemoteError = 6 };

constexpr int kHost = 1;
constexpr int kGpu = 2;
constexpr size_t kMostMessageBytes = 192 << 10;  // Stated from version 9. It is no power of two, on purpose.
constexpr uint64_t kMagic = 0x746369727473;

std::atomic<Logger> logger;
std::atomic<int> version;
std::atomic<int> contexts;

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "strict net plug-in: %s\n", rule);
  std::abort();
}

int failWith(Result result, const char* why) {
  logger.load()(2, ~0UL, __FILE__, __LINE__, "NET/Strict : %s", why);
  return result;
}

bool names(const char* variable, const char* function) {
  const char* chosen = std::getenv(variable);
  return chosen != nullptr && std::strcmp(chosen, function) == 0;
}

bool isToFail(const char* function) { return names("STRICT_NET_FAIL", function); }

void delayIfAsked(const char* function) {
  if (names("STRICT_NET_SLOW", function)) usleep(300'000);
}

// In real plug-ins these functions may call the GPU's driver. A test's "graph-callback" stands for the driver's thread.
void requireRightToDriver() {
  std::array<char, 16> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  require(std::strcmp(name.data(), "tutti-proxy") != 0, "the proxy thread made a call that may need the driver");
  require(std::strcmp(name.data(), "graph-callback") != 0, "a graph's destructor made a call that may need the driver");
}

// Like real plug-ins it pins a buffer once for all connections, and knows it by its address alone.
void countGpuRegistration(const void* start, int change) {
  static std::mutex& mutex = *new std::mutex;
  static std::map<const void*, int>& counts = *new std::map<const void*, int>;
  const std::lock_guard lock(mutex);
  const int before = std::exchange(counts[start], counts[start] + change);
  if (before == 0 || counts[start] == 0)
    logger.load()(3, 0x10, __FILE__, __LINE__, "NET/Strict : %s GPU memory", before == 0 ? "pins" : "releases");
}

std::vector<std::string>& devicePaths() {
  static std::vector<std::string>& paths = *new std::vector<std::string>;
  return paths;
}

struct Context {
  int trafficClass;
  std::atomic<int> openObjects = 0;
};

// What all the connections that one thread has made share.
using Broken = std::shared_ptr<std::atomic<bool>>;
thread_local Broken brokenForThisThread = std::make_shared<std::atomic<bool>>(false);

struct Object {
  Object(Context* itsContext, int itsSocket) : context(itsContext), socket(itsSocket) {
    if (context != nullptr) ++context->openObjects;
  }
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  ~Object() {
    close(socket);
    if (context != nullptr) --context->openObjects;
  }

  Context* context;
  int socket;
  int calls = 0;
};

struct Registration {
  char* start;
  size_t bytes;
  int kind;
  std::string unflushed{};
  char* unflushedAt = nullptr;
};

struct Comm;

struct Request {
  Comm* comm;
  char* data;
  uint64_t bytes;
  Registration* registration;
  bool isFlush = false;
  uint64_t wireBytes = 0;  // It goes before the data.
  size_t moved = 0;
  std::string forGpu{};
  std::string misread{};
  bool isDone = false;
};

struct Comm : Object {
  Comm(Context* itsContext, int itsSocket, bool isSender) : Object(itsContext, itsSocket), sends(isSender) {
    const int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  }

  bool sends;
  Broken broken = brokenForThisThread;
  std::atomic<bool> isInCall = false;
  std::atomic<bool> isRegistering = false;
  std::mutex mutex;  // Registering may overlap with the calls that move data.
  std::list<Registration> registrations;
  std::list<Request> requests;
};

class DataCall {
 public:
  explicit DataCall(Comm& comm) : comm_(comm) {
    require(!comm.isInCall.exchange(true), "two threads used one connection at once");
    comm.mutex.lock();
  }
  ~DataCall() {
    comm_.mutex.unlock();
    comm_.isInCall = false;
  }

 private:
  Comm& comm_;
};

class RegistrationCall {
 public:
  explicit RegistrationCall(Comm& comm) : comm_(comm) {
    requireRightToDriver();
    require(!comm.isRegistering.exchange(true), "two threads changed one connection's registrations at once");
  }
  ~RegistrationCall() { comm_.isRegistering = false; }

 private:
  Comm& comm_;
};

struct Handle {
  uint64_t magic;
  sockaddr_in address;
  uint64_t calls;  // Of connect, which like aws-ofi-nccl's keeps its state here.
  std::array<char, 88> unused;
  uint64_t lastMagic;
};
static_assert(sizeof(Handle) == 128);

int start(int itsVersion, Logger given) {
  logger = given;
  require(version == 0 || (itsVersion >= 11 && contexts > 0), "it was started a second time");
  if (version.exchange(itsVersion) == 0) {
    const char* list = std::getenv("STRICT_NET_DEVICES");
    devicePaths().resize(list != nullptr ? 1 : 2);
    for (; list != nullptr && *list != '\0'; ++list) {
      *list == ',' ? static_cast<void>(devicePaths().emplace_back()) : devicePaths().back().push_back(*list);
    }
  }
  return isToFail("init") ? failWith(kSystemError, "no fabric was found") : kSuccess;
}

int init(void** context, uint64_t /*communicator*/, int itsVersion, const int* trafficClass, Logger given) {
  if (const int result = start(itsVersion, given)) return result;
  ++contexts;
  *context = new Context{*trafficClass};
  return kSuccess;
}

int finalize(void* given) {
  const std::unique_ptr<Context> context(static_cast<Context*>(given));
  require(context->openObjects == 0, "a context was finalized with something open");
  --contexts;
  return kSuccess;
}

int countDevices(int* count) {
  *count = static_cast<int>(devicePaths().size());
  return kSuccess;
}

// Writes each field that the version has, where a C struct would have it.
template <int Version>
int describe(int device, void* properties) {
  size_t offset = 0;
  const auto put = [&](auto value, int fromVersion = 6) {
    if (Version < fromVersion) return;
    offset = (offset + sizeof value - 1) / sizeof value * sizeof value;
    std::memcpy(static_cast<char*>(properties) + offset, &value, sizeof value);  // NOLINT(bugprone-sizeof-expression)
    offset += sizeof value;
  };
  constexpr std::array kNames = {"net0", "net1", "net2", "net3", "net4", "net5", "net6", "net7"};
  const std::string& path = devicePaths().at(device);
  put(kNames.at(device));
  put(path.empty() ? nullptr : path.c_str());
  put(uint64_t(device));  // guid
  put(names("STRICT_NET_GPU", "not offered") ? kHost : kHost | kGpu);
  put(0, 8);  // regIsGlobal
  put(1, 9);  // forceFlush
  put(400'000);
  put(1);     // port
  put(2.5F);  // latency
  put(4096);  // maxComms
  put(1);     // maxRecvs
  put(std::getenv("STRICT_NET_OFFLOAD") != nullptr ? 1 : 0, 7);
  put(0, 7);
  put(1, 9);  // vProps
  for (int index = 0; index < (Version >= 12 ? 8 : 4); ++index) put(device, 9);
  put(kMostMessageBytes, 9);
  put(size_t{1} << 30, 9);  // maxCollBytes
  put(1, 11);               // maxMultiRequestSize
  put(int16_t{-1}, 12);     // railId
  put(int16_t{-1}, 12);     // planeId
  return kSuccess;
}

int openSocket() { return socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); }

int listenOn(void* context, int device, void* given, void** listener) {
  requireRightToDriver();
  require(device >= 0 && device < std::ssize(devicePaths()), "there is no such device");
  if (isToFail("listen")) return failWith(kSystemError, "the port is down");
  auto made = std::make_unique<Object>(static_cast<Context*>(context), openSocket());
  Handle handle{kMagic, {AF_INET, 0, {htonl(INADDR_LOOPBACK)}, {}}, 0, {}, kMagic};
  auto* address = reinterpret_cast<sockaddr*>(&handle.address);
  socklen_t size = sizeof handle.address;
  if (bind(made->socket, address, size) != 0 || listen(made->socket, 1) != 0 ||
      getsockname(made->socket, address, &size) != 0)
    return failWith(kSystemError, "cannot listen");
  std::memcpy(given, &handle, sizeof handle);
  *listener = made.release();
  return kSuccess;
}

int connectTo(void* context, int trafficClass, int device, void* given, void** comm) {
  requireRightToDriver();
  auto& handle = *static_cast<Handle*>(given);
  require(handle.magic == kMagic && handle.lastMagic == kMagic, "the handle is not all that listen wrote");
  *comm = nullptr;
  if (isToFail("connect")) return failWith(kSystemError, "no route to the peer");
  if (++handle.calls < 3) return kSuccess;
  require(handle.calls == 3, "a handle was used twice");
  auto ready =
      std::make_unique<Comm>(static_cast<Context*>(context), socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), true);
  if (connect(ready->socket, reinterpret_cast<sockaddr*>(&handle.address), sizeof handle.address) != 0)
    return failWith(kRemoteError, "the peer is not listening");
  logger.load()(3, 0x10, __FILE__, __LINE__, "NET/Strict : v%d connects through device %d with traffic class %d",
                version.load(), device, trafficClass);
  *comm = ready.release();
  return kSuccess;
}

int acceptFrom(void* given, void** comm) {
  requireRightToDriver();
  auto& listener = *static_cast<Object*>(given);
  const int socket = ++listener.calls < 3 ? -1 : accept4(listener.socket, nullptr, nullptr, SOCK_CLOEXEC);
  *comm = socket < 0 ? nullptr : new Comm(listener.context, socket, false);
  return kSuccess;
}

int registerMemory(void* given, void* data, size_t bytes, int kind, void** registration) {
  require(data != nullptr && bytes != 0 && (kind == kHost || kind == kGpu), "a registration has bad arguments");
  if (isToFail(kind == kGpu ? "regMr of a GPU" : "regMr")) return failWith(kSystemError, "cannot pin memory");
  auto& comm = *static_cast<Comm*>(given);
  const RegistrationCall call(comm);
  if (kind == kGpu) countGpuRegistration(data, 1);
  const std::lock_guard lock(comm.mutex);
  *registration = &comm.registrations.emplace_back(Registration{static_cast<char*>(data), bytes, kind});
  return kSuccess;
}

int deregister(void* given, void* registration) {
  auto& comm = *static_cast<Comm*>(given);
  const RegistrationCall call(comm);
  std::unique_lock lock(comm.mutex);
  const auto ending = std::ranges::find(comm.registrations, registration, [](Registration& one) { return &one; });
  require(ending != comm.registrations.end(), "an unknown registration was ended");
  if (ending->kind == kGpu) {
    lock.unlock();
    delayIfAsked("deregMr of a GPU");
    countGpuRegistration(ending->start, -1);
    lock.lock();
  }
  for (Request& request : comm.requests) {
    if (request.registration == registration) request.registration = nullptr;
  }
  comm.registrations.erase(ending);
  return kSuccess;
}

Request& addRequest(Comm& comm, void* data, size_t bytes, void* given) {
  require(std::ssize(comm.requests) < (version >= 7 ? 32 : 8), "a connection has too many requests");
  require(bytes <= (version >= 9 ? kMostMessageBytes : size_t{1} << 30), "a message is too large");
  auto* const start = static_cast<char*>(data);
  for (Registration& known : comm.registrations) {
    if (&known == given && start >= known.start && start + bytes <= known.start + known.bytes)
      return comm.requests.emplace_back(Request{&comm, start, bytes, &known, false, bytes});
  }
  require(false, "memory is not registered with this connection");
  std::abort();
}

// The receiver sends one byte for each receive that it posts.
int startSend(void* given, void* data, size_t bytes, int tag, void* registration, void** request) {
  auto& comm = *static_cast<Comm*>(given);
  const DataCall call(comm);
  require(comm.sends && tag == 0, "a send has bad arguments");
  *request = &addRequest(comm, data, bytes, registration);
  char posted = 0;
  const ssize_t got = isToFail("isend") ? 0 : recv(comm.socket, &posted, 1, MSG_DONTWAIT);
  if (got == 1) return kSuccess;
  const bool isWaiting = got < 0 && errno == EAGAIN;
  *request = nullptr;
  comm.requests.pop_back();
  return isWaiting ? kSuccess : failWith(kRemoteError, "the connection was lost");
}

template <class Size>
int startReceive(void* given, int count, void** data, Size* bytes, int* tags, void** registrations, void** request) {
  auto& comm = *static_cast<Comm*>(given);
  const DataCall call(comm);
  require(!comm.sends && count == 1 && tags[0] == 0, "a receive has bad arguments");
  require(*request == nullptr, "a receive's completion was made optional");
  if (++comm.calls % 5 == 0) return kSuccess;
  *request = &addRequest(comm, data[0], bytes[0], registrations[0]);
  send(comm.socket, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  return kSuccess;
}

int startFlush(void* given, int count, void** data, int* bytes, void** registrations, void** request) {
  auto& comm = *static_cast<Comm*>(given);
  const DataCall call(comm);
  require(!comm.sends && count == 1, "a flush has bad arguments");
  if (isToFail("iflush")) return failWith(kSystemError, "cannot read from the GPU");
  Request& flush = addRequest(comm, data[0], bytes[0], registrations[0]);
  require(flush.registration->unflushedAt == data[0], "a flush is not of the last receive");
  flush.isFlush = true;
  *request = &flush;
  return kSuccess;
}

int advance(Request& request) {
  const bool sends = request.comm->sends;
  require(request.registration != nullptr, "a request was tested after its memory was deregistered");
  const bool readsGpu = sends && request.registration->kind == kGpu;
  if (readsGpu && names("STRICT_NET_GPU", "stuck")) return kSuccess;
  if (readsGpu && names("STRICT_NET_GPU", "wrong") && request.misread.empty()) {
    request.data = request.misread.assign(request.data, request.bytes).data();
    request.misread.back() ^= 1;
  }
  while (request.moved < sizeof request.wireBytes + request.wireBytes) {
    char* at = reinterpret_cast<char*>(&request.wireBytes) + request.moved;
    size_t left = sizeof request.wireBytes - request.moved;
    if (request.moved >= sizeof request.wireBytes) {
      require(request.wireBytes <= request.bytes, "a message is larger than its receive");
      const bool isHeldBack = !sends && request.registration->kind == kGpu;
      if (isHeldBack) request.forGpu.resize(request.wireBytes);
      at = (isHeldBack ? request.forGpu.data() : request.data) + (request.moved - sizeof request.wireBytes);
      left += request.wireBytes;
    }
    const int socket = request.comm->socket;
    const ssize_t moved =
        sends ? send(socket, at, left, MSG_DONTWAIT | MSG_NOSIGNAL) : recv(socket, at, left, MSG_DONTWAIT);
    if (moved < 0 && errno == EAGAIN) return kSuccess;
    if (moved <= 0) return failWith(kRemoteError, "the connection was lost");
    request.moved += moved;
  }
  request.isDone = true;
  return kSuccess;
}

int test(void* given, int* isDone, int* bytes) {
  auto& request = *static_cast<Request*>(given);
  Comm& comm = *request.comm;
  const DataCall call(comm);
  *isDone = 0;
  if (*comm.broken) return failWith(kSystemError, "another connection was closed with requests in flight");
  for (Request& each : comm.requests) {
    if (each.isDone || each.isFlush) continue;
    if (const int result = advance(each)) return result;
    if (!each.isDone) break;
  }
  if (!request.isDone && !request.isFlush) return kSuccess;
  require(request.registration != nullptr, "a request was tested after its memory was deregistered");
  Registration& registration = *request.registration;
  if (request.isFlush) {
    registration.unflushed.copy(registration.unflushedAt, registration.unflushed.size());
  } else if (!request.forGpu.empty()) {
    registration.unflushed = std::move(request.forGpu);
    registration.unflushedAt = request.data;
  }
  *isDone = 1;
  if (bytes != nullptr) *bytes = request.isFlush ? 0 : static_cast<int>(request.wireBytes);
  comm.requests.remove_if([&](const Request& one) { return &one == &request; });
  return kSuccess;
}

template <bool Sends>
int closeComm(void* given) {
  requireRightToDriver();
  const std::unique_ptr<Comm> comm(static_cast<Comm*>(given));
  require(comm->sends == Sends && !comm->isInCall && !comm->isRegistering,
          "a connection was closed as the wrong kind, or while in use");
  delayIfAsked("close");
  require(comm->registrations.empty(), "a connection was closed with memory still registered");
  if (comm->requests.empty()) return kSuccess;
  *comm->broken = true;
  logger.load()(2, ~0UL, __FILE__, __LINE__, "NET/Strict : closing a connection with requests in flight");
  return kSuccess;
}

int closeListener(void* listener) {
  delete static_cast<Object*>(listener);
  return kSuccess;
}

// The table is a name and then 21 functions, of which older versions read fewer.
using Table = std::array<const void*, 22>;

template <class Function>
const void* entry(Function* function) {
  return reinterpret_cast<const void*>(function);
}

template <int Version>
Table tableOf() {
  enum {
    kName,
    kInit,
    kDevices,
    kProperties,
    kListen,
    kConnect,
    kAccept,
    kRegMr,
    kDeregMr = 9,
    kSend,
    kReceive,
    kFlush,
    kTest,
    kCloseSend,
    kCloseRecv,
    kCloseListen,
    kFinalize = 20
  };
  using Size = std::conditional_t<Version >= 9, size_t, int>;
  using RegionSize = std::conditional_t<Version >= 8, size_t, int>;
  Table table{"Strict"};
  table[kInit] = entry(+[](Logger given) { return start(Version, given); });
  table[kDevices] = entry(countDevices);
  table[kProperties] = entry(describe<Version>);
  table[kListen] =
      entry(+[](int device, void* handle, void** listener) { return listenOn(nullptr, device, handle, listener); });
  table[kConnect] =
      entry(+[](int device, void* handle, void** comm) { return connectTo(nullptr, -1, device, handle, comm); });
  table[kAccept] = entry(acceptFrom);
  table[kRegMr] = entry(+[](void* comm, void* data, RegionSize bytes, int kind, void** registration) {
    return registerMemory(comm, data, bytes, kind, registration);
  });
  table[kDeregMr] = entry(deregister);
  table[kSend] = entry(+[](void* comm, void* data, Size bytes, int tag, void* registration, void** request) {
    return startSend(comm, data, bytes, tag, registration, request);
  });
  table[kReceive] = entry(startReceive<Size>);
  table[kFlush] = entry(startFlush);
  table[kTest] = entry(test);
  table[kCloseSend] = entry(closeComm<true>);
  table[kCloseRecv] = entry(closeComm<false>);
  table[kCloseListen] = entry(closeListener);
  if (Version < 10) return table;

  table[kConnect] = entry(+[](int device, const int* trafficClass, void* handle, void** comm, void** offload) {
    require(*offload == nullptr, "offload was asked for");
    return connectTo(nullptr, *trafficClass, device, handle, comm);
  });
  table[kSend] = entry(+[](void* comm, void* data, size_t bytes, int tag, void* registration, void*, void** request) {
    return startSend(comm, data, bytes, tag, registration, request);
  });
  table[kReceive] = entry(+[](void* comm, int count, void** data, size_t* bytes, int* tags, void** registrations,
                              void** events, void** request) {
    require(events[0] == nullptr, "a profiler's event was given");
    return startReceive(comm, count, data, bytes, tags, registrations, request);
  });
  if (Version < 11) return table;

  table[kInit] = entry(+[](void** context, uint64_t communicator, const int* trafficClass, Logger given, void*) {
    return init(context, communicator, Version, trafficClass, given);
  });
  table[kListen] = entry(listenOn);
  table[kConnect] = entry(+[](void* context, int device, void* handle, void** comm, void** offload) {
    require(*offload == nullptr, "offload was asked for");
    return connectTo(context, static_cast<Context*>(context)->trafficClass, device, handle, comm);
  });
  table[kFinalize] = entry(finalize);
  return table;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): these are NCCL's names.
#pragma GCC visibility push(default)
extern "C" {
Table ncclNetPlugin_v6 = tableOf<6>();
Table ncclNetPlugin_v7 = tableOf<7>();
Table ncclNetPlugin_v8 = tableOf<8>();
Table ncclNetPlugin_v9 = tableOf<9>();
Table ncclNetPlugin_v10 = tableOf<10>();
Table ncclNetPlugin_v11 = tableOf<11>();
Table ncclNetPlugin_v12 = tableOf<12>();
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
