// What the tests can ask of the mock CUDA libraries.
//
// The mock driver keeps CUDA's ordering rules and runs work as soon as they allow. A kernel is a host function of no
// arguments. Nothing blocks: a call that would have to wait fails with kWouldBlock, which stands for a deadlock.
#pragma once

inline constexpr int kWouldBlock = 702;

// MOCK_DRIVER is the driver's version (default 13000), and MOCK_INIT_ERROR a result for cuInit.
// MOCK_COMPUTE_MODES has a digit for each card, its CUcomputemode (default 0).
// MOCK_CARDS is the machine's number of cards (default 1). Card c has PCI bus c, compute capability 9 - c, and this
// many bytes of memory.
inline constexpr unsigned long kMockMemory = 1 << 20;

extern "C" {
int mockStreamsCreated();
int mockStreamsAlive();
int mockAllocationsAlive();
int mockValueOperations();  // Writes of, and waits for, 64-bit values.
int mockDevicesSeenByRuntime();
int mockCurrentCard();
int mockSetCard(int card);
int mockReset();
int mockBeginCapture(void* stream);
int mockEndCapture(void* stream);
}
