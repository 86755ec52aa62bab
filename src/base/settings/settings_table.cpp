// Every setting. docs/reference/settings.md is generated from this table.
#include <array>

#include "base/settings/settings.h"

namespace tutti {
namespace {

using Kind = Setting::Kind;

constexpr Setting words(const char* name, std::string_view fallback = {}, std::string_view meaning = {}) {
  return {name, Kind::Text, fallback, meaning};
}

constexpr Setting integer(const char* name, std::int64_t least, std::int64_t most, std::string_view fallback = {},
                          std::string_view meaning = {}) {
  return {name, Kind::Integer, fallback, meaning, {}, least, most};
}

constexpr Setting choice(const char* name, std::string_view choices, std::string_view fallback = {},
                         std::string_view meaning = {}) {
  return {name, Kind::Choice, fallback, meaning, choices};
}

// NCCL gives some of its switches further values, such as 2 for "automatic" and -2 for "unset".
constexpr Setting anyInteger(const char* name) { return integer(name, INT64_MIN, INT64_MAX); }

constexpr Setting seconds(const char* name, std::string_view fallback, std::string_view meaning) {
  return {name, Kind::Time, fallback, meaning};
}

constexpr std::array kSettings = {
    choice("TUTTI_DEVICE", "auto,host,gpu", "auto",
           "Where a new communicator's buffers live. `auto` takes the GPU if there is one. `host` never loads CUDA."),
    choice("TUTTI_GPU_PATH", "auto,peer,staged,paced", "auto",
           "Forces one of the [paths for several GPUs](architecture.md#gpu-paths), even on one card."),
    choice("TUTTI_GPU_DIRECT", "0,1,auto", "auto",
           "`auto` uses [GPUDirect RDMA](transports.md#gpu-memory) for collectives if a trial succeeds. `1` skips the "
           "trial, and adds large sends and receives."),
    seconds("TUTTI_INIT_TIMEOUT", "600",
            "How long creating a communicator waits for the other ranks. 0 waits for ever."),
    seconds("TUTTI_STALL_REPORT", "30", "After how long a waiting rank says whom it waits for. 0 is never."),
    seconds("TUTTI_TIMEOUT", "0", "After how long a wait becomes an error on every rank. 0 is never."),
    integer("TUTTI_ALLOW_MINORITY", 0, 1, "0",
            "1 lets the smaller side of a [network partition](failures.md#network-partitions) shrink and carry on."),
    integer("TUTTI_LINK_TIMEOUT", 2, 600, "60",
            "After how many seconds a [silent link](cluster.md#outages) to another host is given up."),
    seconds("TUTTI_POISON_TIMEOUT", "10",
            "After how long the process ends if the driver cannot [poison](failures.md#what-a-failed-call-leaves) a "
            "failed call's output. 0 holds the stream for ever instead."),
    integer(
        "TUTTI_REPLACE_GLOO", 0, 1, "0",
        "1 [gives Tutti](run.md#replacing-gloo) to PyTorch programs that ask for Gloo. Only the environment can set "
        "it."),
    integer("TUTTI_HOSTRT_DEVICES", 1, 1024, "8", "How many devices the [host runtime](host-runtime.md) has."),
    seconds("TUTTI_HOSTRT_DELAY", "0.001",
            "How long the host runtime holds back work that nobody waits for, so that a forgotten wait shows."),
    words("TUTTI_PORT_RANGE", "", "`FIRST-LAST`. The ports that a process may listen on. Each process takes one."),
    choice("TUTTI_ENCRYPT", "0,1,auto", "auto",
           "`auto` [encrypts](security.md) data that leaves the machine over TCP. `1` also encrypts it on the loopback "
           "interface, and refuses UCX and net plug-ins. `0`, on all ranks, leaves it in the clear."),
    integer("TUTTI_TCP_CONNECTIONS", 1, 32, "8",
            "How many TCP connections a rank sends over to a peer, once it finds that the network holds one back."),
    words("TUTTI_SECRET", "",
          "The [secret](security.md) of a job that bootstraps at a fixed address. It is never logged."),

    choice("NCCL_DEBUG", "NONE,VERSION,WARN,INFO,ABORT,TRACE", "NONE",
           "How much to log. `ABORT` and `TRACE` log as `INFO`."),
    words("NCCL_DEBUG_FILE", "",
          "Appends the log to this file instead of standard output. `%h` is the host name, `%p` the process id."),
    words(
        "NCCL_DEBUG_SUBSYS", "INIT,ENV",
        "What `INFO` covers: a comma list of `INIT`, `COLL`, `P2P`, `ALLOC`, `ENV` or `ALL`. A leading `^` excludes."),
    words("NCCL_CONF_FILE", "", "A file of `NAME=value` lines, read instead of `~/.nccl.conf`."),
    words("NCCL_COMM_ID", "",
          "`host:port`, where rank 0 listens. `ncclGetUniqueId` then gives the same id everywhere."),
    words("NCCL_HOSTID", "", "Ranks with different values count as on different hosts."),
    words("NCCL_SOCKET_IFNAME", "",
          "A comma list of prefixes of the interfaces to use. A leading `^` excludes, and `=` asks for whole names."),
    choice("NCCL_SOCKET_FAMILY", "AF_INET,AF_INET6", "", "Uses only IPv4, or only IPv6."),
    integer("NCCL_SOCKET_RETRY_CNT", 0, 1000000, "34",
            "How often to call again if the process that made the id refuses."),
    integer("NCCL_SOCKET_RETRY_SLEEP_MSEC", 1, 1000000, "100", "The longest pause between those calls."),
    words("NCCL_NET", "",
          "The [transport](transports.md) to use, with no fallback: `Socket`, `UCX`, `IB` for UCX with an RDMA "
          "port, or the name of a net plug-in. It overrides `ncclConfig_t::netName`."),
    words("NCCL_NET_PLUGIN", "",
          "A comma list of [net plug-ins](transports.md#net-plug-ins) to try instead of `libnccl-net.so`: each a "
          "library, or the NAME in "
          "`libnccl-net-NAME.so`. `none` loads none."),
    words("NCCL_NET_GDR_LEVEL", "",
          "The greatest distance from a GPU to its NIC for `TUTTI_GPU_DIRECT=auto`. Unset is `PXB`."),
    integer("NCCL_IB_DISABLE", 0, 1, "0", "1 keeps UCX from being chosen."),
    words("NCCL_IB_HCA", "",
          "A comma list of prefixes of the adapters for UCX, each perhaps with `:port`. `^` and `=` are as above."),
    integer("NCCL_IB_GID_INDEX", -1, 255, "", "The GID index for RoCE. It sets `UCX_IB_GID_INDEX`."),
    integer("NCCL_IB_TC", -1, 255, "",
            "The traffic class. It sets `UCX_IB_TRAFFIC_CLASS`, and overrides `ncclConfig_t::trafficClass`."),
    integer("NCCL_IB_SL", -1, 15, "",
            "The service level. It sets `UCX_IB_SL`, and overrides `ncclConfig_t::trafficClass`."),
    integer("NCCL_IB_TIMEOUT", 0, 255, "",
            "A packet is sent again after 4.096 us times 2 to this power. 0, or 32 and above, is never. It sets "
            "`UCX_RC_TIMEOUT`."),
    integer("NCCL_IB_RETRY_CNT", 0, 255, "",
            "How often it is sent again, at most 7 times. It sets `UCX_RC_RETRY_COUNT`."),
    integer("NCCL_IGNORE_CPU_AFFINITY", 0, 1, "0",
            "1 gives Tutti's threads all the cores near their GPU, not only those that the calling thread may use."),
    integer("NCCL_COMM_BLOCKING", 0, 1, "", "Overrides `ncclConfig_t::blocking`."),
    integer("NCCL_NUM_RMA_CTX", 0, 1024, "", "Overrides `ncclConfig_t::numRmaCtx`."),
    integer("NCCL_P2P_DISABLE", 0, 1, "0", "1 stages traffic between GPUs through host memory."),
    choice("NCCL_P2P_LEVEL", "LOC,NVL,PIX,PXB,PHB,SYS,0,1,2,3,4,5", "",
           "The greatest distance between GPUs at which calls use P2P. Unset is `PXB`, or `SYS` for two GPUs on AMD "
           "CPUs. `LOC` or `0` acts as `NCCL_P2P_DISABLE=1`."),
    integer("NCCL_WIN_ENABLE", 0, 1, "1", "0 on any rank makes every [window](memory.md#null-windows) null."),
    integer("NCCL_CUMEM_ENABLE", -2, 2, "",
            "0 makes a window over `cudaMalloc` memory [null](memory.md#null-windows) instead of an error."),
    integer("NCCL_MULTI_RANK_GPU_ENABLE", 0, 1, "0",
            "1 lets ranks share a [virtual GPU](run.md#virtual-gpus). They may always share a real one."),
    words("NCCL_TOPO_FILE", "", "A [topology file](topology.md#in-the-library), which decides where P2P applies."),
    words("NCCL_TOPO_DUMP_FILE", "", "Where rank 0 writes the topology."),
    integer("NCCL_MAX_CTAS", 1, 1024, "", "The most thread blocks that a call between GPUs uses."),
    integer("NCCL_MAX_NCHANNELS", 1, 1024, "", "An older name of `NCCL_MAX_CTAS`."),
    integer("NCCL_MAX_NRINGS", 1, 1024, "", "An older name of `NCCL_MAX_CTAS`."),

    words("NCCL_ALGO"),
    anyInteger("NCCL_BUFFSIZE"),
    words("NCCL_CHECK_MODE"),
    anyInteger("NCCL_CHECK_POINTERS"),
    anyInteger("NCCL_COLLNET_ENABLE"),
    anyInteger("NCCL_CROSS_NIC"),
    anyInteger("NCCL_CUMEM_HOST_ENABLE"),
    anyInteger("NCCL_GIN_ENABLE"),
    anyInteger("NCCL_GRAPH_MIXING_SUPPORT"),
    anyInteger("NCCL_GRAPH_REGISTER"),
    anyInteger("NCCL_IB_QPS_PER_CONNECTION"),
    choice("NCCL_LAUNCH_MODE", "PARALLEL,GROUP"),
    anyInteger("NCCL_LAUNCH_ORDER_IMPLICIT"),
    anyInteger("NCCL_LOCAL_REGISTER"),
    anyInteger("NCCL_MIN_CTAS"),
    anyInteger("NCCL_MIN_NCHANNELS"),
    anyInteger("NCCL_MIN_NRINGS"),
    anyInteger("NCCL_MNNVL_ENABLE"),
    words("NCCL_NO_CACHE"),
    anyInteger("NCCL_NSOCKS_PERTHREAD"),
    anyInteger("NCCL_NVB_DISABLE"),
    anyInteger("NCCL_NVLS_ENABLE"),
    anyInteger("NCCL_PAT_ENABLE"),
    words("NCCL_PROFILER_PLUGIN"),
    words("NCCL_PROTO"),
    anyInteger("NCCL_PXN_DISABLE"),
    anyInteger("NCCL_RAS_ENABLE"),
    anyInteger("NCCL_RMA_EAGER_INIT"),
    anyInteger("NCCL_RUNTIME_CONNECT"),
    anyInteger("NCCL_SHM_DISABLE"),
    anyInteger("NCCL_SOCKET_NTHREADS"),
    words("NCCL_TUNER_PLUGIN"),
};

}  // namespace

std::span<const Setting> allSettings() { return kSettings; }

}  // namespace tutti
