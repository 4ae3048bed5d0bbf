// What the parts of the emulator share.
#pragma once

#include <cstdint>
#include <functional>

#define API extern "C" int

struct Stream;

// Adds work to a stream, or to the graph that the stream is capturing.
int enqueue(Stream* stream, std::function<void()> work);

// Calls `thread` once for each thread of each block of a grid.
void run_grid(unsigned across, unsigned down, unsigned threads,
              const std::function<void()>& thread);
