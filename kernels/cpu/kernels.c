// One translation unit, in the order of dependence.
int omp_get_num_threads(void);  // not every compiler that links OpenMP has omp.h
void omp_set_num_threads(int);

#include "vectors.h"
#include "rows.h"
#include "matmul.c"
#include "experts.c"
#include "attention.c"
#include "activations.c"
#include "layers.c"
#include "recurrence.c"
#include "sampling.c"
#include "trees.c"
#include "replay.c"
