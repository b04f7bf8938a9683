/* Bevel: fast, exact operators for deployed neural networks. This header brings in every family. */
#ifndef BEVEL_BEVEL_H
#define BEVEL_BEVEL_H

#include "bevel/core.h"
#include "bevel/deform.h"
#include "bevel/embedding.h"
#include "bevel/gpu.h"
#include "bevel/image.h"
#include "bevel/io.h"
#include "bevel/jagged.h"
#include "bevel/live.h"
#include "bevel/memory.h"
#include "bevel/model.h"
#include "bevel/network.h"
#include "bevel/quantized.h"
#include "bevel/quantized_operators.h"
#include "bevel/random.h"

#endif
