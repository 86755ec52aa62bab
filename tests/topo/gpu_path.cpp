// Prints the path that ranks would take on the GPUs with the numbers given, under the settings in the environment.
#include <cstdio>
#include <cstdlib>

#include "comm/topology.h"

int main(int argc, char** argv) {
  const tutti::Settings settings;
  std::vector<tutti::PeerInfo> peerInfos;
  for (int rank = 0; rank + 1 < argc; ++rank) {
    tutti::PeerInfo peerInfo;
    peerInfo.onGpu = true;
    peerInfo.device = std::atoi(argv[rank + 1]);
    peerInfo.gpu[15] = peerInfo.device;
    peerInfos.push_back(applyTopology(peerInfo, settings, rank));
  }
  std::puts(tutti::Layout(peerInfos).gpuPath() == tutti::GpuPath::Staged ? "staged" : "peer");
}
